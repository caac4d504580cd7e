"""The padding-free forward, over transformers' own modules and weights.

The frames of all clips in a batch are concatenated for every matmul, and separated again
wherever frames meet: in convolutions and in attention.
"""
