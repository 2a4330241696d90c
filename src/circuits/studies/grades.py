"""The grades that the self-test gives to a method on a model whose circuit is known."""

RIGHT = "right"  # The method found what was planted.
MISSED = "missed"  # It claimed nothing false, and did not find all of it.
WRONG = "wrong"  # It made a false claim.
GRADES = (RIGHT, MISSED, WRONG)
