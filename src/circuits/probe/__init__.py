"""Measurements on any model. Nothing here knows how a model was made."""
