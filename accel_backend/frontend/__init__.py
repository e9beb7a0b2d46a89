"""From Dynamo's graph to the ATen graphs that are planned, and the calls that run them."""
