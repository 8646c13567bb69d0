"""Is each file whole, and is it the one that loads?"""
