"""What ranks and nodes say to each other, and what is decided for the job.

Events go in and actions come out. There is no clock, socket or await here.
"""
