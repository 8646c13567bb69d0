"""Did the ranks' shards add up to one save?"""
