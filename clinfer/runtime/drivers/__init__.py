"""Every direct call into a driver, and every workaround for one."""
