name: bag_spearman
