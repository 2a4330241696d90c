"""The question that each of the verdict's five checks answers, in the order in which they are asked."""

QUESTIONS = {
    "behaviour": "Does the model predict a repeat?",
    "necessity": "Does it need these heads?",
    "sufficiency": "Are these heads enough?",
    "composition": "How do they find their target?",
    "copying": "Do they raise the right token?",
}
