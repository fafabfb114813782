name: bag_mae
