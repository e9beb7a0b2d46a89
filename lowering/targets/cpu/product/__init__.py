"""Matrix products.

One factor is copied into a panel whose columns fill the lanes, and a thread keeps the panel for as
long as its tiles share it. The other, the scalars, is read where it lies if it can be. So a layer's
weights are not packed when the batch is the cheaper side to pack. Only a copy of frozen weights
outlives a call.
"""
