name: bag_accuracy
