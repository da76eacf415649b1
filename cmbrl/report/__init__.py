"""What a run says about itself: the verdict, the figures and the HTML report."""
