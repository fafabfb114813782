name: bag_f1
