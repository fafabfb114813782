name: instance_tnr
