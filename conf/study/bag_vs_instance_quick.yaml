defaults: [bag_vs_instance, _self_]
tables: [diabetes, tictactoe, transfusion]
