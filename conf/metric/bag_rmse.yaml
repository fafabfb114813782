name: bag_rmse
