"""Tables that servers hold, reached through TensorFlow's RPC.

A server knows no optimizer. It holds columns and runs the programs that it is sent, as a device does.
"""
