"""Concepts are latents with a name: columns, words, phrases and measured properties of images.

`scores` measures them in some rows, `reliance` finds the Markov blanket of a prediction among them,
and `nuisances` measures those that the user wants removed.
"""
