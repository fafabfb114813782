name: bag_r2
