"""What `import deepspeed` finds under `sharded-optim run`. It gives way to the stand-in."""

from sharded_optim.integrations.deepspeed.stand_in.importer import install

install()
