"""What ranks and their node say to each other, and what the node decides.

Events go in and actions come out. There is no clock, socket or await here.
"""
