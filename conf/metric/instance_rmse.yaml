name: instance_rmse
