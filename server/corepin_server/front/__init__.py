"""What a request passes through in a front end, one way: router, admission, scheduler, channel."""
