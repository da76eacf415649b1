"""The paper's tables and figure, and the way from its method to the default one."""
