name: bag_auc
