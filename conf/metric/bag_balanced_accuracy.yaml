name: bag_balanced_accuracy
