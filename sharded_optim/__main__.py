from sharded_optim.cli.main import main

raise SystemExit(main())
