"""The typed graph that every way into dnnwrap builds. Nothing here touches a device."""
