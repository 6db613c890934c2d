"""`ferrow.Loader`: batches for a training step.

`loader` is what the user holds, and knows where the run stands. For each `epoch`:

    source     the rows: a cache, a cached data set, or a subset of one
    recognise  turns torchvision's transforms into steps that native threads can run
    workers    processes that compute missing rows, and make any batch that the threads cannot
    device     copies batches to a GPU, one step ahead
"""
