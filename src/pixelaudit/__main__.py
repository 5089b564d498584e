from pixelaudit.cli.main import main

raise SystemExit(main())
