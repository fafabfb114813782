name: bag_tnr
