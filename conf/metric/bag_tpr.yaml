name: bag_tpr
