"""The audit and adaptation. They see the new domain, so their figures are kept apart."""
