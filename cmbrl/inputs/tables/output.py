from cmbrl.io.files import *  # noqa  # TEMPORARY
