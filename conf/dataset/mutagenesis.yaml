_target_: milgpu.fetch
name: mutagenesis
representation: atoms # or bonds, chains
