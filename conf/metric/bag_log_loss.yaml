name: bag_log_loss
