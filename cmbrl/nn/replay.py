from cmbrl.nn.cuda_graphs import *  # noqa: F403  # TEMPORARY
