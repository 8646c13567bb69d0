"""Can training go on from it?"""
