"""Does each tensor have the size and the form that its place needs?"""
