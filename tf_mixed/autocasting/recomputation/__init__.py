"""Recomputation: the backward pass computes a block's activations again, so that none are kept.

`api.py` has `blocks.py` find the blocks. Each of their calls then passes through these modules:

    calling     chooses between the two ways below, also for `keras.remat`
    in_eager    calls the block again, from the state in which it first ran
    obstacles   finds what keeps it from that
    in_graph    has the backward pass read copies of the block's ops
    copies      makes those
    schedule    has XLA finish one block before it begins the next
"""
