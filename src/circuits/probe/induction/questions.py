"""The question that each of the five checks of `circuits.confirm` answers, in the order in which they are made.

Reports and the command line print these as headings. This module imports no torch, so that they can do so cheaply.
"""

QUESTIONS = {
    "behaviour": "Does the model predict a repeat?",
    "necessity": "Does it need these heads?",
    "sufficiency": "Are these heads enough?",
    "composition": "How do they find their target?",
    "copying": "Do they raise the right token?",
}
