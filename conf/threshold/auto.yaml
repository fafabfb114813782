method: auto # the learner fits its own cuts, one for bags and one for instances
