# Everything in this module is for other compiled modules: see csrc/values/gather.pxd.
