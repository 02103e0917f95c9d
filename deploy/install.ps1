# Installs the hanzo-engine command from a release, after checking its SHA-256.
#   HANZO_ENGINE_RELEASE  the release's https URL, or a folder with its files
#   HANZO_ENGINE_BIN      where to put the command (default: %LOCALAPPDATA%\Programs\hanzo-engine)

# In a block, so that `irm | iex` leaves the caller's settings alone.
& {
    $ErrorActionPreference = 'Stop'
    $ProgressPreference = 'SilentlyContinue'
    # A release's own copy of this script has its address here.
    $own_release=''
    $release = if ($env:HANZO_ENGINE_RELEASE) { $env:HANZO_ENGINE_RELEASE } else { $own_release }
    if (-not $release) { throw "set HANZO_ENGINE_RELEASE to a release's URL or folder" }
    $folder = if ($env:HANZO_ENGINE_BIN) { $env:HANZO_ENGINE_BIN } else { "$env:LOCALAPPDATA\Programs\hanzo-engine" }
    $folder = $ExecutionContext.SessionState.Path.GetUnresolvedProviderPathFromPSPath($folder)
    $archive = 'hanzo-engine-windows-x86_64.zip'

    $work = [IO.Directory]::CreateDirectory([IO.Path]::Combine([IO.Path]::GetTempPath(), [IO.Path]::GetRandomFileName())).FullName
    try {
        foreach ($name in 'SHA256SUMS', $archive) {
            if ($release -like 'https://*') {
                Invoke-WebRequest -UseBasicParsing -Uri "$release/$name" -OutFile "$work/$name"
            } elseif ($release -like '*://*') {
                throw "a release's URL must start with https://"
            } else {
                Copy-Item -LiteralPath "$release/$name" -Destination "$work/$name"
            }
        }
        $hash = (Get-FileHash -LiteralPath "$work/$archive" -Algorithm SHA256).Hash
        if (-not (@(Get-Content -LiteralPath "$work/SHA256SUMS") -match "^$hash [ *]$([regex]::Escape($archive))$")) {
            throw "$archive does not match its checksum, so nothing was installed"
        }
        Expand-Archive -LiteralPath "$work/$archive" -DestinationPath $work
        [IO.Directory]::CreateDirectory($folder) | Out-Null
        [IO.File]::Copy("$work/hanzo-engine.exe", "$folder/hanzo-engine.new", $true)
        # A program that is running can be renamed, but not replaced or deleted. A later installation deletes it.
        if (Test-Path -LiteralPath "$folder/hanzo-engine.exe") {
            [IO.File]::Move("$folder/hanzo-engine.exe", "$folder/hanzo-engine.$([IO.Path]::GetRandomFileName()).old")
        }
        [IO.File]::Move("$folder/hanzo-engine.new", "$folder/hanzo-engine.exe")
        foreach ($old in [IO.Directory]::GetFiles($folder, 'hanzo-engine.*.old')) {
            Remove-Item -LiteralPath $old -ErrorAction SilentlyContinue
        }
    } finally {
        Remove-Item -Recurse -Force -LiteralPath $work
    }

    Write-Output "Installed hanzo-engine in $folder"
    if (($env:PATH -split [IO.Path]::PathSeparator) -notcontains $folder) { Write-Output 'Add that folder to your PATH.' }
}
