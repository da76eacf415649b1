"""Phase II: find the label's Markov blanket among the latents.

`phase` runs it. `search` is Algorithm 1, `entropy` is the paper's test (Eq. 3 to 5), and `heldout`
is the default test.
"""
