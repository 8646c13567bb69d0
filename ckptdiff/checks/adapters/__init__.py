"""Does an adapter fit its config and its base?"""
