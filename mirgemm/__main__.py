from mirgemm.cli import main

raise SystemExit(main())
