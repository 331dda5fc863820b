"""Audio on its way in and out: framing, resampling, files, buffers, pacing, and the wire format with its client."""
