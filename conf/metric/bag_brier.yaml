name: bag_brier
