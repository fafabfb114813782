"""Many runs side by side: reading their folders, setting learners against data sets, and the page that shows it."""
