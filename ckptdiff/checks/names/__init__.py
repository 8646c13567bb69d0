"""Does each tensor have a place in the model?"""
