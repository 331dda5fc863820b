"""The requests and sockets that begin calls: each checks who is asking, and pairs a transport with a protocol."""
