data: data  # from the root of the project, and laid out as docs/datasets.md says
