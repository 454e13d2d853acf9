"""FlashAttention: two GEMMs round an online softmax, so that no more than a block of scores ever exists.

The fast path takes two shortcuts. Skipping the scores above the diagonal is exact only if they get a weight of 0, and
that times a value is 0. Dividing by the sum of the weights last is exact only if no total overflows. Both hold for
operands that are finite and not huge. So each head is range-checked first, and one that fails takes the slow path
through the same loops, which computes the hidden scores and reads every value that eager reads.
"""
