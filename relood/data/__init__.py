"""Image lists, decoding, transforms, samplers, data loaders and benchmark suites."""
